"""Steer a reply: find the direction from gloom to joy in the residual stream, and add it while the model answers."""

import numpy as np

import nextoken

model = nextoken.load("HuggingFaceTB/SmolLM2-135M-Instruct")
PLACE = "blocks.16.hook_resid_pre"


def mean_stream(words):
    """The residual stream on each word, averaged."""
    return np.mean([model.trace(f"Today everything feels {word}", PLACE)[PLACE][-1] for word in words.split()], axis=0)


joy = mean_stream("wonderful joyful delightful fantastic cheerful beautiful")
gloom = mean_stream("terrible miserable hopeless awful gloomy bleak")

for scale in (-1, 0, 1):
    # From the prompt's last token on: the question is read as it is, and only the reply is pushed.
    patches = {PLACE: nextoken.steer(joy - gloom, scale, positions=slice(-1, None))}
    reply = model.chat("Describe a Monday morning in one sentence.", max_tokens=32, patches=patches)
    print(f"{scale:+}  {reply.text}")
