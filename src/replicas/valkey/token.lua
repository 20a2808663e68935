-- The token in the hash KEYS[2], and the lock on its refresh. `token.rs` describes the operations.
--
-- `holder` stays when its lock ends. So a replica can tell whether another has had the lock since,
-- and a late result never replaces a newer one. Each operation can be repeated without harm.
-- KEYS[3] holds the digests of the last refresh tokens that were sent.
local operation, me, life = ARGV[1], ARGV[2], tonumber(ARGV[3])
local MAX_SPENT, HOUR = 16, 60 * MINUTE

local old = read(KEYS[2])
local locked_until = tonumber(old.locked_until) or 0
local is_superseded = old.holder ~= nil and old.holder ~= me

local function update(...)
  write(KEYS[2], math.max(redis.call('PTTL', KEYS[2]), HOUR), ...)
end

local function hold()
  update('holder', me, 'locked_until', now + life)
end

local function mark_spent(first)
  if not ARGV[first] then return end
  update('spender', me)
  for i = first, #ARGV do redis.call('ZADD', KEYS[3], now, ARGV[i]) end
  redis.call('ZREMRANGEBYRANK', KEYS[3], 0, -MAX_SPENT - 1)
  redis.call('PEXPIRE', KEYS[3], MONTH)
end

local left = old.expires and (tonumber(old.expires) or 0) - now

-- Whether there is a live token that neither of the makers in ARGV[5] and ARGV[6] has made.
local function has_new_token()
  local is_known = old.maker ~= nil and (old.maker == ARGV[5] or old.maker == ARGV[6])
  return old.token and not is_known and (not left or left > 0)
end

local operations = {}

function operations.has_changed()
  local was_forgotten = now - (tonumber(old.forgotten) or 0) < tonumber(ARGV[4])
  return (was_forgotten or has_new_token()) and 1 or 0
end

function operations.take()
  if ARGV[4] == '1' and has_new_token() then
    return { 'token', old.maker or '', old.token, left and math.floor(left) or -1 }
  end
  -- A store that has lost its data grants nothing until the locks that it lost would have ended.
  if old.holder ~= me and (locked_until > now or age < life) then
    return { 'wait', '', '', 0 }
  end
  hold()
  return { 'lock', '', '', 0 }
end

-- It also puts back a lock and its marks, if the store has lost them.
function operations.renew()
  if is_superseded or old.locked_until == '0' then return 0 end
  hold()
  mark_spent(4)
  return 1
end

function operations.spend()
  if is_superseded or old.locked_until == '0' then return 'superseded' end
  if old.spender ~= me and redis.call('ZSCORE', KEYS[3], ARGV[4]) then return 'spent' end
  hold()
  mark_spent(4)
  return 'yours'
end

function operations.finish()
  local token, left, unspent = ARGV[4], tonumber(ARGV[5]), ARGV[6]
  if old.spender == me then redis.call('ZREM', KEYS[3], unspent) end
  if is_superseded then return 0 end
  update('holder', me, 'locked_until', 0)
  if token ~= '' and old.void ~= me then
    redis.call('HDEL', KEYS[2], 'expires')
    if left >= 0 then update('expires', now + left) end
    write(KEYS[2], left >= 0 and left + HOUR or MONTH, 'token', token, 'maker', me)
  end
  return 1
end

-- A refresh that is running keeps its lock and its marks, but its token is not stored.
function operations.forget()
  redis.call('HDEL', KEYS[2], 'token', 'maker', 'expires')
  update('forgotten', now)
  if locked_until > now then update('void', old.holder) else redis.call('DEL', KEYS[3]) end
  return 1
end

return operations[operation]()
