-- Leases units from the token bucket in KEYS[2]. `quota.rs` describes the arguments and the answer.
-- The bucket owes `debt` units at the time `at`, which during a pause is the pause's end.
local KEEP_FOR = 5 * MINUTE
local numbers = {}
for i, text in ipairs(ARGV) do numbers[i] = tonumber(text) end
local rate, burst, need, want, slice, horizon, max_wait, correction, least_debt, pause = unpack(numbers)
local learned_from, learned_to, is_cut, cuts_seen, idle_at_most = unpack(numbers, 11)

local old = read(KEYS[2])
local at, debt = tonumber(old.at), tonumber(old.debt)
local leased, learned, cuts = tonumber(old.leased) or 0, tonumber(old.learned), tonumber(old.cuts) or 0
local last_start, last_units = tonumber(old.last_start) or 0, tonumber(old.last_units) or 0
if not (at and debt) then
  -- The bucket may have been empty when the store lost its data.
  -- A bucket that is missing before it could expire was lost too.
  local lost = idle_at_most < KEEP_FOR and now - idle_at_most or 0
  at, debt = math.max(since, lost), math.max(burst - 1, 0)
else
  -- The time since the last write is at least zero, and at most what the replica has measured since
  -- its own. The rest is a step of the clock or a gap in the data, and the bucket's times move by it.
  local idle = now - (tonumber(old.written) or now)
  local step = idle - math.min(math.max(idle, 0), idle_at_most)
  at, last_start = at + step, last_start + step
end

local function pay_until(time)
  if time > at then at, debt = time, math.max(debt - (time - at) * rate, 0) end
end

pay_until(now)
local least = 0
if last_start > now then
  -- The last lease keeps its time, so units that come back cannot let others start along with it.
  least = math.min(debt, last_units + (last_start - now - horizon) * rate)
end
debt = math.max(debt + correction, least, math.min(least_debt, burst - 1), 0)
pay_until(now + pause)
if pause >= 0 or at > now then
  -- A pause ends without a burst.
  debt = math.max(debt, burst - 1)
end

local function wait_for(units)
  return at - now + math.max(debt + math.min(units, burst) - burst, 0) / rate
end

-- Whether a call gets a lease does not depend on its size, so small calls cannot starve a large one.
local units, wait, again = 0, wait_for(need), 0
if need > 0 then
  if wait_for(0) > horizon then
    again = wait_for(0) - horizon
  elseif wait > max_wait then
    again = wait - max_wait
  else
    units = math.max(need, math.floor(math.min(want, math.max(burst - debt, 0) + slice * rate)))
    debt, leased, last_start, last_units = debt + units, leased + units, now + wait, units
  end
end

if learned_to > 0 then
  if not learned then
    learned = learned_to
  elseif is_cut == 1 and cuts == cuts_seen then
    -- A replica that has sent little has seen too little, so one cut takes half at most.
    learned, cuts = math.max(math.min(learned, learned_to), learned / 2), cuts + 1
  elseif cuts == cuts_seen then
    -- Gains add up. The cap is for a jump that every replica makes when it sees the same header.
    learned = math.max(learned, math.min(learned + learned_to - learned_from, 2 * learned_to))
  end
  redis.call('HSET', KEYS[2], 'learned', learned, 'cuts', cuts)
end

write(KEYS[2], at - now + debt / rate + KEEP_FOR, 'at', at, 'debt', debt, 'leased', leased,
  'last_start', last_start, 'last_units', last_units, 'written', now)

-- As text, since the store would cut numbers down to integers.
local answer = { units, wait, again, at - now, leased, learned or 0, cuts }
for i, number in ipairs(answer) do answer[i] = string.format('%.17g', number) end
return answer
