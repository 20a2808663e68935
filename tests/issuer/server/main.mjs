// An OAuth 2 server that rotates refresh tokens, and revokes a grant if an old one comes again.
// Beside it is an API that takes its access tokens.
//
//     node main.mjs PORT

import { setTimeout as sleep } from "node:timers/promises";
import Provider from "oidc-provider";

const port = Number(process.argv[2]);
const LIFE = 1; // seconds
// A token that was sent just before its end is still on its way for a moment.
const LEEWAY_MS = 300;
// Each reply is held back after the rotation, so that a client can be stopped in that time.
const REPLY_DELAY_MS = 60;

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "my shop",
      client_secret: "p@ss: w+rd/%",
      grant_types: ["client_credentials", "authorization_code", "refresh_token"],
      redirect_uris: [`http://127.0.0.1:${port}/unused`],
    },
  ],
  features: { clientCredentials: { enabled: true }, devInteractions: { enabled: false } },
  rotateRefreshToken: true,
  ttl: { AccessToken: LIFE, ClientCredentials: LIFE, Grant: 3600, RefreshToken: 3600 },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
});

const counts = { issued: 0, failed: 0, revoked: 0 };
const issuedAt = new Map();
let replyIsHeld = () => {};

provider.on("grant.error", () => counts.failed++);
provider.on("grant.revoked", () => counts.revoked++);

const routes = {
  // What a user's sign-in would end with.
  async "/sign-in"(ctx) {
    const [accountId, scope] = ["ada", "offline_access"];
    const client = await provider.Client.find("my shop");
    const grant = new provider.Grant({ accountId, clientId: client.clientId });
    grant.addOIDCScope(scope);
    const grantId = await grant.save();
    const gty = "authorization_code";
    ctx.body = await new provider.RefreshToken({ accountId, client, grantId, gty, scope }).save();
  },

  // The provider counts in whole seconds and tolerates skew, so the exact end is checked here.
  async "/api"(ctx) {
    const token = ctx.get("authorization").replace("Bearer ", "");
    const isLive = Date.now() - issuedAt.get(token) < LIFE * 1000 + LEEWAY_MS;
    const found = (await provider.AccessToken.find(token)) ?? (await provider.ClientCredentials.find(token));
    ctx.status = isLive && found ? 200 : 401;
  },

  // Answers when the next refresh has been made, and its reply has not been sent yet.
  async "/mid-refresh"(ctx) {
    await new Promise((resolve) => (replyIsHeld = resolve));
    ctx.status = 204;
  },

  async "/counts"(ctx) {
    ctx.body = counts;
  },
};

provider.use(async (ctx, next) => {
  if (routes[ctx.path]) return routes[ctx.path](ctx);
  await next();
  if (ctx.body?.access_token) {
    counts.issued++;
    issuedAt.set(ctx.body.access_token, Date.now());
    replyIsHeld();
    await sleep(REPLY_DELAY_MS);
  }
});

provider.listen(port, "127.0.0.1");
