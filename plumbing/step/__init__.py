"""What a step needs around the loop's own lines: outputs, gradients, bad steps, rates and averaged weights."""
