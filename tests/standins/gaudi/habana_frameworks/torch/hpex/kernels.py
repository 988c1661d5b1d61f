import torch


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        /,
    ):
        assert q.dim() == attn_mask.dim() == 4
        assert attn_mask.dtype == q.dtype, "the mask is added to the scores"
        assert softmax_mode in ("None", "fast", "fp32")
        assert (dropout_p, is_causal, valid_seq_len) == (0, False, None), "the stand-in lacks these"
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q @ k.transpose(2, 3) * (scale or q.shape[3] ** -0.5) + attn_mask
        return torch.softmax(scores, -1) @ v
