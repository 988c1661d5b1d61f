"""Tiny random checkpoints that read images, and transformers' own answers from them."""

import base64
import io
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from support.models import QWEN_VISION, VISION, save_tiny, sentencepiece_style_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
FIRST_ID = len(sentencepiece_style_tokenizer())


@dataclass
class Recipe:
    tokens: list[str]  # the image token first
    marker: str
    wrapper: dict
    text: dict
    image_processor: str
    scaling: dict
    processor: str
    processing: dict


def _idefics(name):
    return Recipe(
        [
            "<image>",
            "<fake_token_around_image>",
            "<global-img>",
            "<end_of_utterance>",
            *TILE_TOKENS,
        ],
        "<image>",
        {"image_token_id": FIRST_ID, "vision_config": VISION | {"image_size": 16}},
        {},
        f"{name}ImageProcessor",
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        "Idefics3Processor",  # SmolVLM's own writes the same, and needs packages for video
        {"image_seq_len": 4},
    )


def _qwen(rope, **vision):
    return Recipe(
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"image_token_id": FIRST_ID, "vision_config": QWEN_VISION | vision},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0} | rope},
        "Qwen2VLImageProcessor",
        {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 640}},
        "Qwen3VLProcessor",
        {},
    )


QWEN_VL = _qwen({"mrope_section": [4, 2, 2]}, depth=2, deepstack_visual_indexes=[0, 1])
QWEN_HYBRID = _qwen({"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5})
RECIPES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    # An image has more tokens than the sliding window of 20.
    "gemma3": Recipe(
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"vision_config": VISION | {"image_size": 20}, "mm_tokens_per_image": 25}
        | {f"{name}_token_index": FIRST_ID + n for n, name in enumerate(["image", "boi", "eoi"])},
        {},
        "Gemma3ImageProcessor",
        {"size": {"height": 20, "width": 20}},
        "Gemma3Processor",
        {"image_seq_length": 25},
    ),
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL,
    "qwen3_5": QWEN_HYBRID,
    "qwen3_5_moe": QWEN_HYBRID,
}


@dataclass
class Truth:
    model: object
    processor: object

    def inputs(self, messages, images):
        text = self.processor.tokenizer.apply_chat_template(
            messages,
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        shown = [[each.convert("RGB") for each in images]] if images else None
        return self.processor(
            text=[text], images=shown, add_special_tokens=False, return_tensors="pt"
        )

    def reply(self, messages, images, count, **options):
        """The prompt's ids, the greedy tokens, and the log probabilities at each of them."""
        inputs = self.inputs(messages, images)
        made = self.model.generate(
            **inputs,
            **{"max_new_tokens": count, "do_sample": False, "eos_token_id": None} | options,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        log_probs = torch.cat(made.logits).log_softmax(-1).numpy()
        return prompt, made.sequences[0, len(prompt) :].tolist(), log_probs


def save_tiny_vision(folder, family, **sizes):
    recipe = RECIPES[family]
    sizes |= {"vocab_size": FIRST_ID + len(recipe.tokens), "max_position_embeddings": 512}
    model = save_tiny(folder, family, wrapper=recipe.wrapper, **recipe.text | sizes)
    tokenizer = sentencepiece_style_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": recipe.tokens})
    tokenizer.chat_template = TEMPLATE.replace("MARKER", recipe.marker)
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)  # a family may impose its class
    kind = "" if transformers.utils.is_torchvision_available() else "Pil"
    image_processor = getattr(transformers, recipe.image_processor + kind)(**recipe.scaling)
    image_processor.save_pretrained(folder)
    if family == "gemma3":
        names = dict(zip(["image_token", "boi_token", "eoi_token"], recipe.tokens, strict=True))
        tokenizer._set_model_specific_special_tokens(names)
    # Qwen's would insist on a processor of videos, which needs torchvision.
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = getattr(transformers, recipe.processor)(
            image_processor=image_processor, tokenizer=tokenizer, **recipe.processing
        )
    return Truth(model, processor)


def check_reply(reply, expected, tolerance=2e-4):
    """Compares the tokens, and each one's likeliest alternatives, with `Truth.reply`."""
    _, tokens, log_probs = expected
    assert reply.token_ids == tokens
    for top, row in zip(reply.top_log_probs, log_probs, strict=True):
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=tolerance)


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def disc(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def turn(*parts, role="user"):
    """A message. None stands for an image."""
    content = [{"type": "image"} if x is None else {"type": "text", "text": x} for x in parts]
    return {"role": role, "content": content}
