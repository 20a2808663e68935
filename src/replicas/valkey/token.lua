-- A token, and the lock on its refresh. `token.rs` describes the operations.
--
-- `holder` stays when its lock ends. So a replica can tell whether another has had the lock since,
-- and a late result never replaces a newer one. Each operation can be repeated without harm.
-- SPENT holds the digests of the last refresh tokens that were sent, and `spender` has set the
-- newest. `maker` is the holder that stored `token`. A holder named in `void` may store none.
local TOKEN, SPENT = KEYS[3], KEYS[4]
local operation, me, life = ARGV[1], ARGV[2], tonumber(ARGV[3])
local MAX_SPENT, HOUR = 16, 60 * MINUTE

local old = read(TOKEN)
if (old.era or '') ~= era then
  -- The token may have been forgotten, and the lock may have changed hands, in writes that are lost.
  redis.call('HDEL', TOKEN, 'token', 'maker', 'expires', 'holder', 'locked_until')
  old = read(TOKEN)
end
local locked_until, forgotten = tonumber(old.locked_until) or 0, tonumber(old.forgotten) or 0
local left = old.expires and (tonumber(old.expires) or 0) - now
local is_superseded = old.holder ~= nil and old.holder ~= me

local function update(keep_for, ...)
  write(TOKEN, keep_for, 'era', era, ...)
end

-- The hash of a lock is kept long, so that a clock that steps ahead does not remove it.
local function hold()
  update(MONTH, 'holder', me, 'locked_until', now + life)
end

local function mark_spent(first)
  if not ARGV[first] then return end
  local newest = tonumber(redis.call('ZRANGE', SPENT, -1, -1, 'WITHSCORES')[2]) or 0
  for i = first, #ARGV do redis.call('ZADD', SPENT, math.max(now, newest + 1), ARGV[i]) end
  redis.call('ZREMRANGEBYRANK', SPENT, 0, -MAX_SPENT - 1)
  redis.call('PEXPIRE', SPENT, MONTH)
end

local function hold_and_spend()
  hold()
  if ARGV[4] then update(MONTH, 'spender', me) end
  mark_spent(4)
end

-- A hash that knows of a later `forget` has not lost these marks, and the user may have removed them.
local function put_back(first)
  if math.floor(forgotten) <= tonumber(ARGV[first]) then mark_spent(first + 1) end
end

-- Whether there is a live token that neither of the makers in ARGV[5] and ARGV[6] has made.
local function has_new_token()
  local is_known = old.maker ~= nil and (old.maker == ARGV[5] or old.maker == ARGV[6])
  return old.token and not is_known and (not left or left > 0)
end

local operations = {}

function operations.has_changed()
  local function is_recent(time) return time <= now and now - time < tonumber(ARGV[4]) end
  return (is_recent(forgotten) or is_recent(tonumber(era) or 0) or has_new_token()) and 1 or 0
end

function operations.take()
  if ARGV[4] == '1' and has_new_token() then
    return { 'token', old.maker or '', old.token, left and math.floor(left) or -1 }
  end
  if old.holder ~= me then
    -- A new era grants nothing until the locks that it has lost would have ended.
    if now < era_began + life then return { 'closed', '', '', math.ceil(era_began + life - now) } end
    -- A lock also looks old after the clock has stepped ahead or the store has hung. So its second
    -- half counts from when another replica first finds it unrenewed.
    if locked_until > 0 and old.last_chance ~= old.locked_until then
      if now < locked_until - life / 2 then
        return { 'held', '', '', math.ceil(locked_until - life / 2 - now) }
      end
      locked_until = now + life / 2
      update(MONTH, 'locked_until', locked_until, 'last_chance', locked_until)
    end
    if now < locked_until then return { 'held', '', '', math.ceil(locked_until - now) } end
  end
  hold()
  return { 'lock', '', '', 0 }
end

-- It also puts back a lock and its marks, if the store has lost them. A `forget` may have been lost
-- with them, so the token of that refresh is not stored.
function operations.renew()
  if is_superseded or old.locked_until == '0' then return 0 end
  if not old.holder then update(MONTH, 'void', me) end
  hold_and_spend()
  return 1
end

-- Under a lock that was lost, other replicas may have yet to put back their marks.
function operations.spend()
  if old.holder ~= me or old.void == me or old.locked_until == '0' then return { 'lost', 0 } end
  if old.spender ~= me and redis.call('ZSCORE', SPENT, ARGV[4]) then return { 'spent', 0 } end
  hold_and_spend()
  return { 'yours', math.floor(forgotten) }
end

function operations.finish()
  local token, new_left, unspent = ARGV[4], tonumber(ARGV[5]), ARGV[6]
  if old.spender == me then redis.call('ZREM', SPENT, unspent) end
  put_back(7)
  if old.holder ~= me then return is_superseded and 0 or 1 end
  if token ~= '' and old.void ~= me then
    old.token, left = token, new_left >= 0 and new_left
    redis.call('HDEL', TOKEN, 'expires')
    update(MONTH, 'token', token, 'maker', me)
    if left then update(MONTH, 'expires', now + left) end
  end
  local needed_for = old.token and math.max(left or MONTH, 0) or 0
  update(needed_for + HOUR, 'locked_until', 0)
  return 1
end

function operations.put_back()
  put_back(4)
  return 1
end

-- A refresh that may be running keeps its lock and its marks, but its token is not stored.
function operations.forget()
  redis.call('HDEL', TOKEN, 'token', 'maker', 'expires')
  update(math.max(redis.call('PTTL', TOKEN), HOUR), 'forgotten', now, 'void', old.holder or '')
  if locked_until <= now then redis.call('DEL', SPENT) end
  return 1
end

return operations[operation]()
