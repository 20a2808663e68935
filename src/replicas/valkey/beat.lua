-- Tells the era, and counts the replicas if there is a KEYS[3]. That sorted set holds each replica's
-- id, scored by the time at which it no longer counts.
if not KEYS[3] then return { false, era_began } end
local id, life = ARGV[1], ARGV[2]

redis.call('ZADD', KEYS[3], now + life, id)
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', now)
-- These are from before the clock went back.
redis.call('ZREMRANGEBYSCORE', KEYS[3], now + 2 * life, '+inf')
redis.call('PEXPIRE', KEYS[3], life)
return { redis.call('ZCARD', KEYS[3]), era_began }
