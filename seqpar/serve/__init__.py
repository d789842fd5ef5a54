"""An HTTP server for a model that stays loaded, with the routes that OpenAI's client and SGLang's users expect."""
