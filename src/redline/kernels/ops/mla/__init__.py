"""MLA and DeepSeek-V4's compressed attention: all heads share one cache row for each token."""
