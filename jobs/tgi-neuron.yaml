# Each replica starts a TGI of its own on two Neuron cores, for a model compiled for them.
input: data/tickets.jsonl
model: llama-7b
request:
  prompt: "Summarise this support ticket: {{ body }}"
  params: {temperature: 0, max_tokens: 128}
engine:
  type: openai
  command: [text-generation-launcher, --model-id, /models/llama-7b-neuron, --max-batch-size, "4",
            --hostname, 127.0.0.1, --port, "{port}",
            --shard-uds-path, "/tmp/tgi-{port}"]  # replicas on one node must not share it
  resources: {neuron_cores: 2}
  max_concurrency: 4  # the batch size that the model was compiled for
output: ../out/tgi-neuron
