# tickets.py replaces both paths with those of its day.
input:
  path: s3://acme/tickets/
  id_column: ticket_id
model: meta-llama/Llama-3.1-8B-Instruct
request:
  system: You summarise support tickets.
  prompt: "{{ body }}"
  params: {temperature: 0, max_tokens: 256}
output: s3://acme/summaries/
