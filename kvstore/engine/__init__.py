"""What the engine connectors share.

Nothing else in `kvstore` imports it, since parts need torch.
"""
