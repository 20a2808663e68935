-- The start of every script. All times are in milliseconds, by the store's clock.
local VERSION = 1
local SECOND, MINUTE, MONTH = 1000, 60000, 30 * 86400000

local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

-- Since when the store has had the data of the group that KEYS[1] belongs to.
local since = math.min(tonumber(redis.call('GET', KEYS[1])) or now, now)
redis.call('SET', KEYS[1], since, 'PX', MONTH)

-- The fields of a hash. A later release may add fields. If it changes what one means, it raises
-- `version`, and this release leaves the hash alone.
local function read(key)
  local list, fields = redis.call('HGETALL', key), {}
  for i = 1, #list, 2 do fields[list[i]] = list[i + 1] end
  if (tonumber(fields.version) or VERSION) > VERSION then
    error({ err = 'ERR ' .. key .. ' was written by a later release, in format ' .. fields.version })
  end
  return fields
end

local function write(key, life, ...)
  redis.call('HSET', key, 'version', VERSION, ...)
  redis.call('PEXPIRE', key, string.format('%d', math.min(life, MONTH)))
end

