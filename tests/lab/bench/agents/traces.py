"""Writes small traces in the two formats."""

import json


def weka_turn(ids, extra=0, out=4, think=0.0, size=8, **fields):
    """`ids` name the whole blocks, and `extra` tokens follow them."""
    lengths = {"in": len(ids) * size + extra, "out": out}
    return {"type": "n", **lengths, "hash_ids": list(ids), "think_time": think, **fields}


def subagent(*turns, **fields):
    return {"type": "subagent", "requests": list(turns), **fields}


def weka(*entries, size=8, **fields):
    return {"id": "a", "block_size": size, "requests": list(entries), **fields}


def mooncake(timestamp, tokens, ids, out=3, **fields):
    lengths = {"input_length": tokens, "output_length": out}
    return {"timestamp": timestamp, **lengths, "hash_ids": ids, **fields}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
