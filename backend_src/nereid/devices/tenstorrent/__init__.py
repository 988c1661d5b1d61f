"""Tenstorrent, whose own model takes the place of the decoder and the ops."""

from nereid.devices.tenstorrent.device import Tenstorrent

__all__ = ["Tenstorrent"]
