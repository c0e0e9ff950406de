# A SageMaker endpoint whose container takes OpenAI bodies, as TGI's does.
# Credentials are boto's usual ones.
input: data/tickets.jsonl
model: llama-7b
request:
  prompt: "Summarise this support ticket: {{ body }}"
  params: {temperature: 0, max_tokens: 128}
engine:
  type: sagemaker
  endpoint_name: llama-7b
  region: us-east-1
  max_concurrency: 4
limits: {max_tokens: 50000000, max_failed_records: 100}
output: ../out/sagemaker
