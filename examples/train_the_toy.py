"""Train a copy of the toy, by gradient descent on one sentence, until it has learned to say it."""

import nextoken

PROMPT, ANSWER = "Explain RAG", "RAG is a retrieval method"
LEARNING_RATE = 0.1

model = nextoken.load("toy", backend="reference")
print(f"At first it says: {model.generate(PROMPT, max_tokens=8).text.strip()}")

for step in range(1, 501):
    gradients = model.weight_gradients([f"{PROMPT} {ANSWER} <eos>"])
    model = model.descend(gradients, LEARNING_RATE)  # every weight moves a little way against its gradient
    said = model.generate(PROMPT, max_tokens=8).text.strip()
    if step % 5 == 0:
        print(f"step {step:3}  loss {gradients.loss:.3f}  {said}")
    if said == ANSWER:
        break

print(f"After {step} steps it says: {said}")
