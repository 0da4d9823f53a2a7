// A whole client in another language: XADD, XREAD, HGETALL and a msgpack library.
//
//   npm install && node predict.mjs MODEL 1 2.5
//
// It sends the numbers as a float32 column, to a model with one input.
import { randomUUID } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { createClient, RESP_TYPES } from "redis";

const [model, ...numbers] = process.argv.slice(2);
const prefix = `${process.env.TENSORQ_NAMESPACE ?? "tq"}:{${model}}`;
const redis = await createClient({ url: process.env.TENSORQ_URL }).connect();

const values = Float32Array.from(numbers, Number);
const tensor = { dtype: "float32", shape: [values.length, 1], data: new Uint8Array(values.buffer) };
const id = randomUUID();
await redis.xAdd(`${prefix}:requests`, "*", { id, reply: id, inputs: Buffer.from(encode(tensor)) });

await redis.xRead({ key: `${prefix}:inbox:${id}`, id: "0" }, { BLOCK: 30_000 });
const binary = redis.withTypeMapping({ [RESP_TYPES.BLOB_STRING]: Buffer });
const record = await binary.hGetAll(`${prefix}:request:${id}`);
await redis.close();

if (String(record.state) !== "done") {
  console.error(String(record.message ?? "no result in 30 s"));
  process.exit(1);
}
for (const [name, { dtype, shape, data }] of Object.entries(decode(record.outputs))) {
  // Copied, since a typed array must be aligned.
  const shown = dtype === "float32" ? new Float32Array(Uint8Array.from(data).buffer) : "...";
  console.log(`${name} ${dtype} [${shape}] ${shown}`);
}
