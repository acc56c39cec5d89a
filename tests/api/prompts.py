"""The prompts that chat requests become, under the published templates and two of our own."""

import copy
import json

from redline.api.anthropic.request import as_chat
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.chat_prompt import render_chat
from redline.text.chat_template import ENCODERS, ChatTemplate

HI = [{"role": "user", "content": "Hi"}]
# Our own templates behave like the published ones, so that tests can run where those are absent.
_TURNS = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages if m.role == 'user' %}{% set ns.asked = messages.index(m) %}{% endfor %}
{%- for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
{%- if strict and m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
<{{ m.role }}>
{%- if loop.index0 > ns.asked or preserve_thinking %}{{ m.reasoning_content }}{% endif %}
{{- m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}
{%- endfor %}"""
OWN = {
    "always reasons": "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
    + _TURNS
    + "{% if add_generation_prompt %}<assistant><think>{% endif %}",
    "strict": "{% set strict = true %}{{ {'low': 1, 'xhigh': 3}[reasoning_effort or 'low'] + 0 }}"
    + _TURNS
    + "{% if add_generation_prompt %}<assistant><think>"
    + "{{ '</think>' if enable_thinking is false }}{% endif %}",
}
PUBLISHED = ["GLM-5", "GLM-5.2", "GLM-5.3", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "Qwen3.8-27B"]
FAMILIES = [*OWN, "deepseek_v4", *PUBLISHED]
# The templates in `PICKY` refuse the same histories as those of Qwen3.5, Llama 3 and Gemma.
_PLAIN = """{% for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}{% endfor %}"""
PICKY = {
    "needs a user": """{% if 'user' not in messages | map(attribute='role') %}
        {{ raise_exception('no user') }}{% endif %}"""
    + _PLAIN,
    "one call": """{% for m in messages if 'tool_calls' in m and m.tool_calls | length != 1 %}
        {{ raise_exception('not one call') }}{% endfor %}"""
    + _PLAIN,
    "alternates": """{% for m in messages %}
        {% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('turns') }}{% endif %}
        {% endfor %}"""
    + _PLAIN,
}
ALSO_PUBLISHED = [
    *("GLM-5.3-Flash", "Qwen3.6-35B-A3B-NVFP4", "Qwen3-Coder-480B-A35B-Instruct"),
    *("DeepSeek-V4.1-Flash", "granite-3.1-1b-a400m-instruct", "SmolLM2-135M-Instruct"),
]
EVERY_TEMPLATE = [*FAMILIES, *PICKY, *ALSO_PUBLISHED]


def _published(folder):
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text()
    return json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]


class Prompts:
    """Renders requests as a server with this family's template would."""

    def __init__(self, processor, family, folder=None):
        source = (OWN | PICKY).get(family) or ENCODERS.get(family) or _published(folder / family)
        template = ChatTemplate(source, {})
        self.processor = copy.copy(processor)
        self.processor.template, self.processor.traits = template, template.traits

    def rendered(self, messages=HI, **body):
        return render_chat(Fields({"messages": messages, **body}), self.processor)

    def chat(self, messages=HI, **body):
        return self.rendered(messages, **body).text

    def messages(self, messages=HI, **body):
        return render_chat(as_chat(Fields({"messages": messages, **body})), self.processor).text


def reasons(prompt):
    """Whether the model is free to reason."""
    return not prompt.rstrip().endswith("</think>")
