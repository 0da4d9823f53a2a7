worker: exec tensorq worker
bulk: exec tensorq bulk worker
