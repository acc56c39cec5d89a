"""Lines in the formats of SGLang's logs."""

QWEN = {
    "model_path": "Qwen/Qwen3.5-122B-A10B-FP8",
    "tp_size": 2,
    "mem_fraction_static": 0.85,
    "max_running_requests": 48,
    "speculative_algorithm": "EAGLE",
    "mamba_scheduler_strategy": "extra_buffer",
    "mamba_full_memory_ratio": 0.9,
    "disable_radix_cache": False,
    "disable_overlap_schedule": False,
    "random_seed": 1,
}


def stamp(second=0, ranks=""):
    day, hour, minute = 1 + second // 86400, second // 3600 % 24, second // 60 % 60
    return f"[2026-03-{day:02} {hour:02}:{minute:02}:{second % 60:02}{ranks and ' '}{ranks}]"


def arguments(**values):
    listed = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"{stamp()} server_args=ServerArgs({listed})"


def start_up(running=48, tokens=900000, slots=None, **values):
    return [
        arguments(**{"model_path": "owner/model", "max_running_requests": running} | values),
        *[f"{stamp(5)} Mamba Cache is allocated. max_mamba_cache_size: {slots}"] * bool(slots),
        f"{stamp(6, 'TP0')} Capture cuda graph bs [1, 2, 4, 8, 16]",
        f"{stamp(8, 'TP0')} max_total_num_tokens={tokens}, chunked_prefill_size=8192, "
        f"max_prefill_tokens=16384, max_running_requests={running}, context_len=262144",
        f"{stamp(9)} The server is fired up and ready to roll!",
    ]


def decode(running, second=10, queued=0, usage=0.1, rate=100.0, ranks="TP0", extra=""):
    return (
        f"{stamp(second, ranks)} Decode batch, #running-req: {running}, #token: 500, "
        f"token usage: {usage:.2f}, {extra}cuda graph: {running <= 16}, "
        f"gen throughput (token/s): {rate:.2f}, #queue-req: {queued}"
    )
