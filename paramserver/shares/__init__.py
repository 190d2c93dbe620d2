"""What a share of a call is, for the server and the workers alike: cut, sent, computed, checked and joined."""
