"""The model as a graph of operations: recorded once into a plan, which taps and patches then edit."""
