"""The lab: tools that measure, compare, verify and explain any OpenAI or SGLang server.

It reaches a server only over HTTP and never imports torch, so it also runs on a laptop.
"""
