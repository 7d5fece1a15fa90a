-- The Redis tier's ledger, which runs in the server so that all clients share it. ledger.py explains the rules.
-- A record's name ends in "-TENANT.kv".

local action, prefix = ARGV[1], ARGV[2]
local capacity, max_uses, idle_seconds = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local FIRST = 6 -- of the action's own arguments

local records = prefix .. "records" -- name: "size uses depth"
local held = prefix .. "held" -- tenant: bytes
local seen = prefix .. "seen" -- tenant: time of its last use
local now = tonumber(redis.call("TIME")[1])

local function tenant_of(name)
  return string.match(name, "-(%x+)%.kv$")
end

local function ranks_of(tenant)
  return prefix .. "ranks:" .. tenant
end

local function look_up(name)
  local size, uses, depth = string.match(redis.call("HGET", records, name) or "", "(%d+) (%d+) (%d+)")
  return tonumber(size), tonumber(uses), tonumber(depth)
end

local function rank_of(name)
  return tonumber(redis.call("ZSCORE", ranks_of(tenant_of(name)), name))
end

local function tick(amount)
  return redis.call("INCRBY", prefix .. "clock", amount)
end

local function bonus(uses)
  return math.floor(capacity * math.log(math.min(uses, max_uses)) / math.log(2))
end

local function enter(name, size, uses, depth, rank)
  local tenant = tenant_of(name)
  redis.call("HINCRBY", held, tenant, size - (look_up(name) or 0))
  redis.call("HSET", records, name, string.format("%d %d %d", size, uses, depth))
  redis.call("ZADD", ranks_of(tenant), rank, name)
  redis.call("HSET", seen, tenant, now)
end

local function forget(tenant)
  redis.call("HDEL", held, tenant)
  redis.call("HDEL", seen, tenant)
end

local function remove(name)
  local tenant = tenant_of(name)
  local size = look_up(name) or redis.call("STRLEN", prefix .. name)
  redis.call("DEL", prefix .. name)
  redis.call("HDEL", records, name)
  redis.call("ZREM", ranks_of(tenant), name)
  if redis.call("HINCRBY", held, tenant, 0 - size) <= 0 then forget(tenant) end
end

-- Takes one step towards the cap, and returns how many records that evicted; nothing if the cap holds.
local function evict()
  local holdings, tenants, total, num_active = redis.call("HGETALL", held), {}, 0, 0
  for i = 1, #holdings, 2 do
    local is_idle = (tonumber(redis.call("HGET", seen, holdings[i])) or 0) < now - idle_seconds
    tenants[#tenants + 1] = { name = holdings[i], bytes = tonumber(holdings[i + 1]), is_idle = is_idle }
    total, num_active = total + tenants[#tenants].bytes, num_active + (is_idle and 0 or 1)
  end
  if total <= capacity then return nil end
  local victim, lowest = nil, math.huge
  for _, tenant in ipairs(tenants) do
    if tenant.is_idle or tenant.bytes * num_active > capacity then
      local first = redis.call("ZRANGE", ranks_of(tenant.name), 0, 0, "WITHSCORES")
      if #first == 0 then -- the server's own maxmemory has taken this part of the ledger
        forget(tenant.name)
        return 0
      end
      if tonumber(first[2]) < lowest then victim, lowest = first[1], tonumber(first[2]) end
    end
  end
  remove(victim)
  return 1
end

if action == "admit" then
  for i = FIRST, #ARGV, 5 do
    local name, size, depth, parent = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2]), ARGV[i + 4]
    local uses = math.max(tonumber(ARGV[i + 3]), select(2, look_up(name)) or 1)
    local rank = math.max(rank_of(name) or 0, tick(size) + bonus(uses) - depth)
    local parent_rank = parent ~= "" and rank_of(parent) or math.huge
    enter(name, size, uses, depth, math.min(rank, parent_rank - 1))
  end
  local num_evicted = 0
  for count in evict do num_evicted = num_evicted + count end
  return num_evicted
elseif action == "touch" then
  local clock = tick(#ARGV - FIRST + 1)
  for i = FIRST, #ARGV do
    local size, uses, depth = look_up(ARGV[i])
    if size then enter(ARGV[i], size, uses + 1, depth, clock + bonus(uses + 1) - depth) end
  end
elseif action == "remove" then
  for i = FIRST, #ARGV do remove(ARGV[i]) end
end
return 0
