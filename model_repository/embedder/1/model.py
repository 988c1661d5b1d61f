from nereid.backend.embedder import Embedder


class TritonPythonModel(Embedder):
    pass
