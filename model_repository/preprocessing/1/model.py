from nereid.backend.preprocessing import Preprocessing


class TritonPythonModel(Preprocessing):
    pass
