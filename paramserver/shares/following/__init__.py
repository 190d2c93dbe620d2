"""Follows the batch through each operation of a share, so that shares add up to the batch by construction."""
