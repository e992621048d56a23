"""The libp2p daemon, the DHT, the invite and framed links. The only importer of hivemind."""
