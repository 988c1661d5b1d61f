class FusedRMSNorm:
    @staticmethod
    def apply(x, weight, eps, /):
        scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale).to(x.dtype) * weight
