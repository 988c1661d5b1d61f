"""The real models that tests use, and tiny random ones."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

PASSAGE = (
    "The lighthouse stood on a shelf of black rock at the mouth of the estuary. Every evening its "
    "keeper climbed the stairs, cleaned the salt from the glass, and wrote the weather in a book "
    "that nobody read. In the winter of the great storm the supply boat did not come for five "
    "weeks, and he learned to bake bread from seed potatoes and to mend the pump with wire. When "
    "the inspector finally arrived, he found the lamp burning, the brass polished, and the keeper "
    "teaching a cormorant to count. The report mentions only that the oil had been used sparingly."
)

# Like Llama 2's and Mistral's: it writes the BOS itself, and drops what earlier replies thought.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ m.role }}] {{ m.content[:6] if m.role == 'assistant' else m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def user(text):
    return [{"role": "user", "content": text}]


def sentencepiece_style_tokenizer():
    """Adds a BOS, marks spaces with a leading ▁, and spells unknown characters as bytes."""
    letters = list("▁abcdefghijklmnopqrstuvwxyz.,")
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [("t", "h"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("e", "r"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


def save_tiny(folder, family="llama", generation=None, shard="1GB", **overrides):
    """Saves a random checkpoint, and returns transformers' model of it."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {
        "vocab_size": 323,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 72}
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    # transformers' own start has zero biases, unit gains and flat attention, which hide faults.
    for parameter in model.parameters():
        parameter.data.normal_(*((0.7, 0.3) if parameter.dim() == 1 else (0, 0.2)))
    model.save_pretrained(folder, max_shard_size=shard)
    sentencepiece_style_tokenizer().save_pretrained(folder)
    if generation:
        edit_json(folder / "generation_config.json", **generation)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 320), k=count)


def greedy(model, ids, max_tokens, **options):
    """transformers' own continuation."""
    prompt = torch.tensor([ids])
    made = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens, **options
    )
    return made[0, len(ids) :].tolist()
