from nereid.backend.postprocessing import Postprocessing


class TritonPythonModel(Postprocessing):
    pass
