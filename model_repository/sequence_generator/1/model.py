from nereid.backend.sequence_generator import SequenceGenerator


class TritonPythonModel(SequenceGenerator):
    pass
