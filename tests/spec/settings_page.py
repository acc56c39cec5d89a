"""Writes docs/settings.md from the table: `python -m tests.spec.settings_page`."""

import re
from pathlib import Path

from redline.spec.kinds import Choice, Integer, JsonObject, Share, Switch, Text
from redline.spec.settings import TABLE, flag

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"

INTRODUCTION = """\
<!-- Generated from the settings table by `python -m tests.spec.settings_page`. -->

# Settings

`redline serve` takes each setting as a flag, or as any unique prefix of one. `redline.Engine`
takes the same names in snake case.

```sh
redline serve Qwen/Qwen3-30B-A3B-FP8 --max-running-requests 64 --kv-cache-dtype fp8_e4m3
```

Settings are resolved once, from what you gave, the model's shape and the free memory. Start-up
prints each one that was limited or has no effect. Under `settings`, `/server_info` gives every
setting's `value`, `requested`, `source` and `reason`.

| Source | Meaning |
|---|---|
| `default` | You gave nothing, and the default below holds. |
| `user` | Your value holds. |
| `derived` | Left open or `auto`, and worked out from the model, the hardware or other settings. |
| `limited` | The value could not be met. The reason gives the cause. |
| `ignored` | Your value has no effect. |

Memory goes first to the weights and to the workspace of the largest step, which holds
`--chunked-prefill-size` prompt tokens and one token for each running request. The cache takes
what `--mem-fraction-static` leaves. If it is then too small for one request of full length,
`--context-length` is lowered, so every accepted request can finish. `--max-running-requests` is
lowered only if the cache cannot give each request one page, and its recurrent state if it has any.
"""

FORMS = {Switch: "", Integer: "integer", Share: "0 to 1", JsonObject: "JSON", Text: "text"}


def render():
    lines, section = [INTRODUCTION.rstrip()], None
    for name, entry in TABLE.items():
        if entry.section != section:
            section = entry.section
            lines += ["", f"## {section}", "", "| Flag | Takes | Default | Meaning |"]
            lines.append("|---|---|---|---|")
        flags = ", ".join(f"`{flag(alias)}`" for alias in (name, *entry.aliases))
        if isinstance(entry.kind, Choice):
            takes = ", ".join(f"`{choice}`" for choice in entry.kind.names)
        else:
            takes = FORMS[type(entry.kind)]
        if isinstance(entry.kind, Switch):
            default = "on" if entry.default else "off"
        else:
            default = "" if entry.default is None else f"`{entry.default}`"
        meaning = re.sub(r"--[a-z-]+", r"`\g<0>`", entry.help)
        lines.append(f"| {flags} | {takes} | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
