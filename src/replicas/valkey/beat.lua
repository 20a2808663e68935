-- Counts the replicas. KEYS[2] holds each one's id, scored by when it is given up for dead.
local id, life = ARGV[1], ARGV[2]

redis.call('ZADD', KEYS[2], now + life, id)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
redis.call('PEXPIRE', KEYS[2], life)
return redis.call('ZCARD', KEYS[2])
