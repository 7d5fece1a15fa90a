"""`kvtide bench`: named workloads and open-loop load against any OpenAI-compatible server."""
