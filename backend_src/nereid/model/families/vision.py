"""The families that read images, each a `Vision`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from nereid.errors import StartupError
from nereid.model.spec import ImageSpec
from nereid.model.vision import Inputs, Vision
from nereid.text.image_layouts import FixedLayout, GridLayout, ImageLayout, TiledLayout

IDEFICS_LONGEST = 4096  # its processor scales a larger image down again


class Idefics3(Vision):
    processor_class = "Idefics3ImageProcessor"
    module_names = ("vision_model", "connector")
    connector_class = "Idefics3Connector"

    def layout(self, name_of: Callable[[int], str]) -> ImageLayout:
        config, processor = self.config, self.processor
        tile, token = processor.max_image_size["longest_edge"], name_of(config.image_token_id)
        longest = processor.size["longest_edge"] if processor.do_image_splitting else tile
        if longest > IDEFICS_LONGEST:
            raise StartupError(f"a longest_edge over {IDEFICS_LONGEST} is not supported")
        return TiledLayout(
            marker=token,
            token=token,
            token_id=config.image_token_id,
            length=(tile // config.vision_config.patch_size // config.scale_factor) ** 2,
            tile=tile,
            longest=longest,
            boundary="<fake_token_around_image>",
            overview="<global-img>",
        )

    def connectors(self) -> list[nn.Module]:
        return [_module(self.config, self.connector_class)]

    def features(self, modules: list[nn.Module], inputs: Inputs) -> Tensor:
        (tower, connector), tiles = modules, inputs["pixel_values"][0]
        # One tile's activations stay in a CPU's cache. All are of one size, so none has padding.
        batches = torch.split(tiles, 1 if tiles.is_cpu else len(tiles))
        states = torch.cat([connector(tower(batch).last_hidden_state) for batch in batches])
        return states.flatten(0, 1)[None]


class SmolVlm(Idefics3):
    processor_class = "SmolVLMImageProcessor"
    connector_class = "SmolVLMConnector"


class Gemma3(Vision):
    processor_class = "Gemma3ImageProcessor"
    module_names = ("vision_tower", "multi_modal_projector")

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec(two_way=True)

    def layout(self, name_of: Callable[[int], str]) -> ImageLayout:
        if self.processor.do_pan_and_scan:
            raise StartupError("do_pan_and_scan in its image processor is not supported")
        config, start = self.config, name_of(self.config.boi_token_index)
        return FixedLayout(
            marker=start,
            token=name_of(config.image_token_index),
            token_id=config.image_token_index,
            length=config.mm_tokens_per_image,
            before=f"\n\n{start}",
            after=f"{name_of(config.eoi_token_index)}\n\n",
        )

    def connectors(self) -> list[nn.Module]:
        return [_module(self.config, "Gemma3MultiModalProjector")]

    def features(self, modules: list[nn.Module], inputs: Inputs) -> Tensor:
        tower, projector = modules
        states: Tensor = projector(tower(inputs["pixel_values"]).last_hidden_state)
        return states


class Qwen3(Vision):
    """Qwen3-VL, and Qwen3.5, which adds no features to its layers' outputs."""

    processor_class = "Qwen2VLImageProcessor"
    module_names = ("visual",)

    @property
    def spec(self) -> ImageSpec:
        is_vl, text = "_vl" in self.config.model_type, self.config.text_config
        deep_layers = len(self.config.vision_config.deepstack_visual_indexes) if is_vl else 0
        if deep_layers >= text.num_hidden_layers:
            raise StartupError("deepstack_visual_indexes in its config reach the last layer")
        sections = text.rope_parameters.get(
            "mrope_section", (24, 20, 20) if is_vl else (11, 11, 10)
        )
        return ImageSpec(deep_layers=deep_layers, axes=tuple(sections))

    def layout(self, name_of: Callable[[int], str]) -> ImageLayout:
        processor, token = self.processor, name_of(self.config.image_token_id)
        return GridLayout(
            marker=token,
            token=token,
            token_id=self.config.image_token_id,
            side=processor.patch_size * processor.merge_size,
            min_pixels=processor.size["shortest_edge"],
            max_pixels=processor.size["longest_edge"],
        )

    def features(self, modules: list[nn.Module], inputs: Inputs) -> Tensor:
        made = modules[0](inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return torch.stack([made.pooler_output, *made.get("deepstack_features", ())])


def _module(config: Any, name: str) -> nn.Module:
    """Builds a module whose class transformers does not export."""
    kind = config.model_type
    modeling = import_module(f"transformers.models.{kind}.modeling_{kind}")
    module: nn.Module = getattr(modeling, name)(config)
    return module


# By the `model_type` in config.json.
VISION: dict[str, type[Vision]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
    "gemma3": Gemma3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
}
