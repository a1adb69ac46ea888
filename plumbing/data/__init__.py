"""Examples on their way to the loop: their order, their readers and the batches."""
