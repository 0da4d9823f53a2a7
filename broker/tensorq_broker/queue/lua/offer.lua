-- offer: what a model's workers say of themselves. Writes nothing.
-- KEYS: the workers hash, the model hash.
-- Returns Redis's time, the published signatures, and each worker's last heartbeat.
local workers, model = KEYS[1], KEYS[2]

return {now_ms(), call('HGET', model, 'signatures') or '{}', call('HVALS', workers)}
