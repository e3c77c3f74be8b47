"""What training, the shipper and the commands share about delivery: where to send, and how far it has got."""
