class OpenAIChatCompletionsClient:
    get_response = None

    def __init__(self, connection):
        self.connection = connection
