from nereid.backend.update_weights import UpdateWeights


class TritonPythonModel(UpdateWeights):
    pass
