from nereid.backend.generator import Generator


class TritonPythonModel(Generator):
    pass
