"""The fast machinery that heads share: routing, streaming, tiles and sharding."""
