"""A model's vision tower. transformers' own image processor and modules compute the features."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from nereid.errors import StartupError
from nereid.model.compat import UPGRADE_ADVICE
from nereid.model.spec import ImageSpec
from nereid.model.weights.stored import StoredTensor, Weights
from nereid.text.image_layouts import ImageLayout

Inputs = dict[str, Tensor]


class Vision(ABC):
    """How one family reads images. It holds no weights."""

    processor_class: ClassVar[str]
    module_names: ClassVar[tuple[str, ...]]  # as the checkpoint has them

    def __init__(self, config: Any, processor_values: dict[str, Any]) -> None:
        # Older versions lack this class, and with torchvision would fail later, on the tower.
        if not hasattr(transformers, self.processor_class + "Pil"):
            raise StartupError(f"for this model's image processor, {UPGRADE_ADVICE}")
        # As transformers chooses. The two kinds differ a little in how they scale an image.
        kind = "" if transformers.utils.is_torchvision_available() else "Pil"
        processor = getattr(transformers, self.processor_class + kind)
        self.config, self.processor = config, processor.from_dict(processor_values)
        if not self.processor.do_resize:
            raise StartupError("do_resize = False in its image processor is not supported")

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec()

    @abstractmethod
    def layout(self, name_of: Callable[[int], str]) -> ImageLayout:
        """Says which tokens an image becomes. `name_of` gives the text of a token."""

    def connectors(self) -> list[nn.Module]:
        """The modules that follow the tower, for the rest of `module_names`."""
        return []

    @abstractmethod
    def features(self, modules: list[nn.Module], inputs: Inputs) -> Tensor:
        """Computes one image's features, as [1 + deep layers, tokens, hidden size]."""

    def tensors_in(self, weights: Weights) -> dict[str, StoredTensor]:
        prefixes = tuple(f"{name}." for name in self.module_names)
        return {_plain(name): weights.peek(name) for name in weights if name.startswith(prefixes)}


class VisionTower:
    """The loaded modules that turn an image into features."""

    def __init__(
        self, vision: Vision, weights: Weights, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._vision, self._device, self._dtype = vision, device, dtype
        self._caller = caller = threading.local()
        with transformers.initialization.no_init_weights():
            tower = transformers.AutoModel.from_config(vision.config.vision_config, dtype=dtype)
            # Not the tower itself, which keeps its rotary frequencies in float32.
            self._modules = [tower, *(each.to(dtype) for each in vision.connectors())]
        whole = nn.ModuleDict(dict(zip(vision.module_names, self._modules, strict=True)))
        whole.to(device).eval().requires_grad_(False)
        self._tensors = {_plain(name): values for name, values in whole.state_dict().items()}
        for module in whole.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: caller.pause(inputs[0]))
        list(self.plan_update(weights))

    def plan_update(self, weights: Weights) -> Iterator[None]:
        """Checks the tower's tensors, if there are any, and gives an iterator that writes them."""
        stored = self._vision.tensors_in(weights)
        for name, target in self._tensors.items() if stored else ():
            if name not in stored:
                raise StartupError(f"the vision tower has no tensor {name}")
            stored[name].require_shape(tuple(target.shape), "the config")
        return self._write(stored) if stored else iter(())

    def prepare(self, image: Image.Image) -> Inputs:
        """Runs the image processor on the host. Any number of threads may do so at once."""
        return dict(self._vision.processor(images=[image], return_tensors="pt"))

    def encode(self, inputs: Inputs, pause: Callable[[Tensor], None]) -> Tensor:
        """Gives the features on the host. `pause` is called with each large product's input."""
        self._caller.pause = pause
        pause(inputs["pixel_values"])
        placed = {
            name: values.to(self._device, self._dtype if values.is_floating_point() else None)
            for name, values in inputs.items()
            if isinstance(values, Tensor)
        }
        with torch.no_grad():
            return self._vision.features(self._modules, placed).cpu()

    def _write(self, stored: dict[str, StoredTensor]) -> Iterator[None]:
        for name, target in self._tensors.items():
            target.copy_(stored[name].read())
            yield


def _plain(name: str) -> str:
    """Drops the level `vision_model`, which only some versions of transformers have."""
    return name.replace(".vision_model.", ".")
