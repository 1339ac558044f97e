// With no argument, prints zod's JSON schemas by name. With "check", reads [name, JSON text] pairs and prints those that zod rejects.
import { readFileSync } from "node:fs";
import { z } from "zod";

const pet = (kind) => z.object({ kind: z.literal(kind).default(kind), age: z.int().min(0).max(30).optional() });
const tree = z.object({
  name: z.string().max(4),
  get children() {
    return z.array(tree).max(2).optional();
  },
});
const fields = {
  record: z.record(z.string(), z.number()),
  recordOfEnum: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  recordOfPattern: z.record(z.string().regex(/^[a-c]{2}$/), z.null()),
  startsWith: z.string().startsWith("a/b"),
  affixes: z.string().startsWith('"').endsWith(".txt").includes("-").max(12),
  lowercase: z.string().lowercase().min(2),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  ulid: z.ulid(),
  nanoid: z.nanoid(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidr: z.cidrv4(),
  base64: z.base64(),
  hostname: z.hostname(),
  e164: z.e164(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  duration: z.iso.duration(),
  password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\s).{6,10}$/),
  word: z.string().regex(/\b(cat|dog)\b/),
  loose: z.string().regex(/^[\w-.]+$/),
  int: z.int(),
  int32: z.int32(),
  float32: z.float32(),
  float64: z.float64(),
  step: z.number().positive().lt(10).multipleOf(0.25),
  tagged: z.discriminatedUnion("kind", [pet("cat"), pet("dog")]),
  union: z.union([z.string().max(3), z.array(z.int()).min(1), z.null()]),
  both: z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.boolean() })),
  tuple: z.tuple([z.literal(1), z.string()], z.boolean()),
  template: z.templateLiteral(["id-", z.int(), z.enum(["px", "em"])]),
  never: z.object({ a: z.never().optional(), b: z.any() }),
  json: z.json(),
  tree,
};
const schemas = Object.fromEntries(Object.entries(fields).map(([name, value]) => [name, z.strictObject({ value })]));

const written = ([name, schema]) => [
  [name, z.toJSONSchema(schema, { io: "input" })],
  [`${name} draft-7`, z.toJSONSchema(schema, { target: "draft-7" })],
];
const rejected = ([name, text]) => !schemas[name.split(" ")[0]].safeParse(JSON.parse(text)).success;
const answer =
  process.argv[2] === "check"
    ? JSON.parse(readFileSync(0, "utf8")).filter(rejected)
    : Object.fromEntries(Object.entries(schemas).flatMap(written));
console.log(JSON.stringify(answer));
