"""DeepSeek-V4's hyper-connections, in which the residual is several streams that layers mix."""
