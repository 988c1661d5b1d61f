"""Intel Gaudi. The vendor's packages are imported only when a card is counted or opened."""

from nereid.devices.gaudi.device import Gaudi

__all__ = ["Gaudi"]
