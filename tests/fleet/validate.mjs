// Reads a JSON list of Kubernetes objects, and prints for each its schema's objection, or null.
import { readFileSync } from "node:fs";

const packages = {
  "keda.sh": "@kubernetes-models/keda",
  "gateway.networking.k8s.io": "@kubernetes-models/gateway-api",
};
const objections = [];
for (const object of JSON.parse(readFileSync(0, "utf8"))) {
  const from = packages[object.apiVersion.split("/")[0]] ?? "kubernetes-models";
  const models = await import(`${from}/${object.apiVersion}/${object.kind}`);
  try {
    new models[object.kind](object).validate();
    objections.push(null);
  } catch (error) {
    objections.push(error.message);
  }
}
console.log(JSON.stringify(objections));
