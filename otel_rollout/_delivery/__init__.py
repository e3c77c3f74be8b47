"""What training, the shipper and the commands share about delivery: where to send, how far it got, and waiting for it."""
