from nereid.backend.vllm.model import VllmModel


class TritonPythonModel(VllmModel):
    pass
