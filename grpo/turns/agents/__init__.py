"""The endpoint through which an agent that is written for OpenAI's API talks to the policy."""
