"""The markers with which models set their reasoning apart.

Reasoning stands before the answer, either between two tags or, as gpt-oss writes it, in messages whose headers name a
channel: `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`.
"""

import re

TAGS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}
"""The nearest effort that templates know."""
START, CHANNEL, BODY, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
TURN = f"{START}assistant"
PARTS = {**TAGS, START: BODY, CHANNEL: BODY, **dict.fromkeys(TAGS.values(), "")}
"""Each marker that may precede the answer, and what ends the part that it begins. A stray closing tag begins none."""
OPENED = re.compile(rf"(?:{'|'.join(map(re.escape, [*TAGS, TURN]))})\s*\Z")
SKIPPED = re.compile(rf"({'|'.join(map(re.escape, TAGS))})\s*(?:{'|'.join(map(re.escape, TAGS.values()))})\s*\Z")
"""The ends of prompts whose template has begun the reasoning, or has switched it off with an empty thought."""
