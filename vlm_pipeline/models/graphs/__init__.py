"""The layers that families build their encoder graphs from."""
