"""The gateway: episodes that an outside agent drives, by making requests as it would to any model server.

    agent  --HTTP-->  EpisodeGateway  --queue-->  GatewayEpisode  <--token ids-->  Engine
    (program.py)      (server.py)                 (episode.py, recorder.py)

Agents and their servers have threads of their own. The rollout is touched only by the thread that runs the engine.
"""
